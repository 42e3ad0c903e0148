"""Small kernels that turn masks, offsets and seeds into the form in which others read them."""
