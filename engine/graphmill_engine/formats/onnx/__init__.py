"""The ONNX importer.

`protobuf` recognises a file, `model` turns its protobuf messages into plain values, and `importer` makes a Graph of
them. `scope` lowers each node: by a function in `ops`, or else by expanding the function that defines the op.
Nothing is imported here, so that only an ONNX model pays for importing the onnx package.
"""
