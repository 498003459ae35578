"""Log lines, tables and pictures, all drawn from the Report."""
