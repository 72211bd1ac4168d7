"""Where tiles are kept between tasks: in memory, or in files of a scratch directory."""
