"""The fault campaign: seeded runs that inject faults, heal, and then demand exactness."""
