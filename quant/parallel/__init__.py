"""Working through samples on threads, or on a Dask cluster."""
