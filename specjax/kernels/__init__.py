"""The model's operations in two forms: `xla` runs anywhere, and `cpu` calls our C++."""
