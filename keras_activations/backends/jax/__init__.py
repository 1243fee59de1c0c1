"""JAX: values leave a step among its results, and inner traces by callback."""
