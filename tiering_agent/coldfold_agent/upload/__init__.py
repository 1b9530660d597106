"""Executes upload plans: builds containers, stores them and writes receipts."""
