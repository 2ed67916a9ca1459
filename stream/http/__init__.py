"""HTTP in front of the pool: routes, their schema, and a server with no broker."""
