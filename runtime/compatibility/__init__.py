"""What stock ncnn gets wrong, in which builds, and how ncnnq keeps clear of it."""
