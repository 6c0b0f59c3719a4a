from specjax.runs.provenance import date_of as date_of
