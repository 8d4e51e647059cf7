"""Hash families, tables and samplers: pure functions over pytrees."""
