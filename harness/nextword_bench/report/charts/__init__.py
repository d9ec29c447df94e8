"""The charts of a report. A `draw_*` function yields no chart if the result group lacks the data for it."""
