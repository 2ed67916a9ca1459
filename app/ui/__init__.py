"""`rankstream ui`: a local page that looks into rankings. It writes to no file, topic or key of the user's."""
