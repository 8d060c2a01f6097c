"""The table that FSCIL papers print."""
