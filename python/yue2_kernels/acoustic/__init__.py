"""The stages after the tokens: the non-autoregressive (NAR) layers and the VAE's decoder."""
