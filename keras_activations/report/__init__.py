"""Reading logs back: tables, plots and the report page. Nothing here imports Keras."""
