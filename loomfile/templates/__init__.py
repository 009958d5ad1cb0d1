"""Templates: parsing them, rendering them within limits, and putting values into bash as text."""
