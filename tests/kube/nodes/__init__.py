"""On a real cluster of three nodes, with the image and the chart."""
