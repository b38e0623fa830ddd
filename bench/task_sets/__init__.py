"""Sets of tasks at the scale of real ones: images, disks, forks, kills and concurrency."""
