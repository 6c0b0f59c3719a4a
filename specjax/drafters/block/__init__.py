"""Drafts that propose a block in one pass: DFlash (Chen et al., 2026), DSpark and DFlash 2."""
