"""The local page of `rankstream ui`, which looks into rankings. It writes to no file, topic or key of the user's."""
