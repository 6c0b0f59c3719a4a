from specjax.runs.provenance import sole_writer as sole_writer
