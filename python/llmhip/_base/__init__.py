"""What every other part uses: errors, files, text and the hub."""
