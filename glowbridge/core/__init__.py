"""What every other package uses: errors, progress, wording, arrays and the host system."""
