"""What each cluster command does. Each surveys the cluster, asks the judge, and only then acts."""
