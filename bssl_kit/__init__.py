"""What is built on bssl_ref and is not in the paper. Import the module that you need."""
