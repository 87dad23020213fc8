"""Patterns for finding stored values in the raw bytes of etcd's files, where no index leads to them."""

VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# In the database, a KeyValue has three numbers between its key and the length of its value.
BEFORE_VALUE = rb"\x10%s\x18%s %s\*" % (VARINT, VARINT, VARINT)
# The apiserver stores an object as protobuf, encrypted, as JSON or as CBOR.
VALUE_START = rb"k8s\0|k8s:enc:|\{|\xd9\xd9\xf7"
