"""Language models behind one protocol. This package does not depend on the measurement code."""
