"""Whatever fsspec reaches. fsspec itself is imported only once a URL is met."""
