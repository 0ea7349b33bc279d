"""What the library needs of the process and of TensorFlow: patches, versions, memory, logs."""
