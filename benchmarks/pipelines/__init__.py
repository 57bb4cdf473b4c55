"""Three live pipelines on a stage, beside the ways in which people build them without one."""
