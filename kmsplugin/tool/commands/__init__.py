"""One file for each command, imported when it is used. The other files here hold flags and output that they share."""
