"""EAGLE-3 heads (Li et al., 2025)."""
