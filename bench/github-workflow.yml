# Copy this to .github/workflows/, and set the two values under `env`.
name: nextword-bench

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  HARNESS: . # where pip finds nextword-bench; in your repository, git+URL@TAG
  SUITE: bench/guard.toml

jobs:
  guard:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the guard needs the base
          submodules: recursive
          lfs: true # for tracked models; the guard fetches the base's version itself
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles(env.SUITE) }}
      - name: Install
        run: |
          pip install torch==2.16.0 --index-url https://download.pytorch.org/whl/cpu
          pip install "$HARNESS"
          if [ -f pyproject.toml ] || [ -f setup.py ]; then pip install -e .; fi
      - name: Select the base
        id: base
        env:
          # Empty for a pull request, and all zeros on a branch's first push.
          BEFORE: ${{ github.event_name == 'push' && github.event.before || '' }}
          DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        run: |
          resolve_commit() { git rev-parse --verify --quiet "$1^{commit}" || true; }
          base=
          if [ -n "${BEFORE//0/}" ]; then
            # After a force push, no branch has the previous commit, but the server may still have it.
            [ -n "$(resolve_commit "$BEFORE")" ] || git fetch --quiet origin "$BEFORE" || true
            base=$(resolve_commit "$BEFORE")
          fi
          if [ -z "$base" ] && [ -n "$BEFORE" ]; then
            base=$(git merge-base HEAD "origin/$DEFAULT_BRANCH" || true)
          fi
          # A pull request is checked out merged, so its first parent is its target.
          if [ -z "$base" ] || [ "$base" = "$(resolve_commit HEAD)" ]; then
            base=$(resolve_commit HEAD~1)
          fi
          [ -n "$base" ] || echo "::notice::This is the first commit, so the guard has no base."
          echo "commit=$base" >> "$GITHUB_OUTPUT"
      - name: Measure
        run: nextword-bench run "$SUITE" --out "$RUNNER_TEMP/report"
      - name: Guard
        if: steps.base.outputs.commit != ''
        env:
          BASE: ${{ steps.base.outputs.commit }}
        run: nextword-bench guard "$SUITE" --against "$BASE" --join "$RUNNER_TEMP/report"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: nextword-bench
          path: ${{ runner.temp }}/report
