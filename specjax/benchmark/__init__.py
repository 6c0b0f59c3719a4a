"""`specjax bench`: what users run, timed on their own GPUs or TPUs with random weights."""
