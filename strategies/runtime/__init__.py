"""What the library needs of the process and of TensorFlow: patches, versions, memory and logs.

Read `patching.py` first, which has the three ways to wrap a function of another library.
"""
