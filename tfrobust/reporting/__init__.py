"""A result as text, as a page, as a spreadsheet and as TensorBoard summaries."""
