"""Loading, adapting, scoring with and exporting models."""
