"""CSV, Excel and Parquet files, read as rows of cells."""
