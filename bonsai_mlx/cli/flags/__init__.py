"""The flags that commands share, and the variables and .env files that can set them."""
