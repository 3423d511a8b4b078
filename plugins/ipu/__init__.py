"""The IPU plugin. Only `restrike.plugins.IPUPlugin` is public."""
