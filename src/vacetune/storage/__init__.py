"""Reading and writing files safely, and opening what earlier releases wrote."""
