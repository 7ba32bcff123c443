"""The compiled kernels. Each subfolder is a package that Hugging Face's `kernels` can load."""
