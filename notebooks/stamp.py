"""Writes the repository's address into the notebooks' set-up cells and into every badge: ./run stamp URL [BRANCH]"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BADGES = re.compile(r"<!-- badges (\S+) -->.*?<!-- -->")


def stamp(url: str, branch: str = "main") -> None:
    if not (found := re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+?)(\.git)?/?", url)):
        sys.exit(
            f"Colab opens notebooks only from GitHub, so {url} cannot be used. Give https://github.com/OWNER/REPO."
        )
    if not re.fullmatch(r"[\w./-]+", branch):
        sys.exit(f"{branch} is no branch name. Give one such as main.")
    repository = found[1]

    def badges(match: re.Match) -> str:
        path = f"notebooks/{match[1]}.ipynb"
        colab = f"https://colab.research.google.com/github/{repository}/blob/{branch}/{path}"
        shown = f"[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({colab})"
        if match[1] < "03":  # The others need more than Binder's 2 GB.
            binder = f"https://mybinder.org/v2/gh/{repository}/{branch.replace('/', '%2F')}?labpath={path}"
            shown += f" [![Open in Binder](https://mybinder.org/badge_logo.svg)]({binder})"
        return f"<!-- badges {match[1]} -->{shown}<!-- -->"

    def stamped(line: str) -> str:
        source_url = f'SOURCE_URL = "https://github.com/{repository}@{branch}"'
        return re.sub(r'^SOURCE_URL = ".*"', source_url, BADGES.sub(badges, line))

    for path in ROOT.glob("notebooks/*.ipynb"):
        notebook = json.loads(path.read_bytes())
        for cell in notebook["cells"]:
            cell["source"] = list(map(stamped, cell["source"]))
        path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    readme = ROOT / "README.md"
    readme.write_text(stamped(readme.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    stamp(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
