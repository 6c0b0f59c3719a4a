from specjax.runs.manifests import written_whole as written_whole
