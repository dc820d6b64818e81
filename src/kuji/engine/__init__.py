"""The numerical core. It works on arrays and indices, and knows no arm names, field names or tables."""
