"""XLA optimizations, program digests and the compile cache.

Each optimization equals some plain JAX code, which its docstring names. It applies only inside a
`context.TraceContext` for its platform, and never when `JAXQL_PLAIN=1` is set.
"""
