"""What one worker takes on."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 60  # in which a body must arrive
ROWS = 1024  # of a request
COLUMNS = 1024  # distinct keys in the records of a request
LABELS = 1024  # of a row
EXPLANATIONS = 10_240  # of a request
QUEUED_ROWS = 8192
QUEUED_BYTES = 128 << 20  # of the bodies of all unanswered requests
BATCH_ROWS = 256  # a batch takes no further request once it has so many
