"""Using a released model: predict, adapt and export."""
