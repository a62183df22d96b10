# Copy to .github/workflows/, in a repository with jobs.toml at its root. It opens a pull request when the hub has
# changed, and fails on a regression. Actions must be allowed to create pull requests, in the repository's settings.
name: Nightly tuning

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

concurrency: nightly-tuning

permissions:
  contents: write
  pull-requests: write

jobs:
  tune:
    runs-on: self-hosted  # with the device, and with autotune and gh on its PATH
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false  # keeps hub-history/ from the night before

      - name: Tune
        run: |
          rm -f hub-history/nightly.md
          autotune nightly jobs.toml

      - name: Publish
        if: ${{ !cancelled() && hashFiles('hub-history/nightly.md') != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cat hub-history/nightly.md >> "$GITHUB_STEP_SUMMARY"
          git add hub
          git diff --cached --quiet && exit 0
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --message "Update the tuned kernels"
          git push --force origin HEAD:refs/heads/nightly-tuning
          if [ -n "$(gh pr list --head nightly-tuning)" ]; then
            gh pr comment nightly-tuning --body-file hub-history/nightly.md
          else
            gh pr create --head nightly-tuning --title "Update the tuned kernels" --body-file hub-history/nightly.md
          fi
