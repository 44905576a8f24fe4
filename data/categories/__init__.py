"""Lists of COCO categories, a name a line."""
