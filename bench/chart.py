"""The comparison as an SVG, one panel for each workload."""

ROW = 24
LABELS = 145
BARS = 215
PANEL = 410


def bars(results: dict[str, dict[str, float]]) -> str:
    shapes = []
    height = 0
    for panel, (workload, figures) in enumerate(results.items()):
        wholes = sorted((value, name) for name, value in figures.items())
        left = panel * PANEL + LABELS
        height = (len(wholes) + 2) * ROW
        shapes.append(f'<text x="{left}" y="18" font-weight="bold">{workload}: CPU ms per step</text>')
        for row, (value, name) in enumerate(wholes, 1):
            top = row * ROW + 6
            width = BARS * value / wholes[-1][0]
            colour = "#1f6feb" if name == "turnwire" else "#afb8c1"
            shapes += [
                f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{left}" y="{top}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{left + width + 6:.1f}" y="{top + 13}">{value:.1f}</text>',
            ]
    size = f'width="{PANEL * len(results)}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
