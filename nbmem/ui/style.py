"""The style sheet. Text takes the page's colour and surfaces are translucent, so any theme suits.

It only polishes. GitHub drops it, as Jupyter does for a notebook that is not trusted, so outputs must read without it.
"""

# MathJax, old and new, would take a caption's $x$ for a formula.
ROOT_CLASSES = "nbmem tex2jax_ignore mathjax_ignore"

# For plain HTML. Where a rule starts with `.nbmem.nbmem`, that is to outweigh the notebook's own rule for the tag.
PAGE_STYLE = """<style>
.nbmem { color: var(--jp-ui-font-color1, var(--colab-primary-text-color, currentColor)); max-width: 1080px;
  font: 13px/1.45 var(--jp-ui-font-family, system-ui, sans-serif); --line: #8884; --surface: #8881; }
.nbmem .nbmem-card { border: 1px solid var(--line); border-radius: 8px; padding: 12px 14px; box-sizing: border-box; }
.nbmem-title { font-size: 15px; font-weight: 600; }
.nbmem-quiet { opacity: .7; font-weight: 400; }
.nbmem-unstyled { display: none; }
.nbmem-stack { display: flex; flex-direction: column; gap: 8px; min-width: 0; overflow-wrap: anywhere; }
.nbmem-stack.nbmem-summary { gap: 14px; }
.nbmem-spread { display: flex; justify-content: space-between; align-items: baseline; gap: 0 12px; flex-wrap: wrap; }
.nbmem-row { display: flex; flex-wrap: wrap; gap: 10px 20px; }
.nbmem-row > * { flex: 1 1 220px; min-width: 0; }
.nbmem-legend { display: flex; flex-wrap: wrap; gap: 1px 10px; font-size: 11px; }
.nbmem.nbmem .nbmem-note { border-left: 3px solid #939aa5; background: var(--surface); padding: 5px 10px; margin: 0;
  border-radius: 3px; overflow-wrap: anywhere; color: inherit; font: inherit; }
.nbmem.nbmem details.nbmem-note { margin: 4px 0; }
.nbmem.nbmem .nbmem-good { border-color: #2fb49b; background: #2fb49b1f; }
.nbmem.nbmem .nbmem-bad { border-color: #e5534b; background: #e5534b1f; }
.nbmem.nbmem .nbmem-warning { border-color: #f0a23b; background: #f0a23b1f; }
.nbmem.nbmem .nbmem-leading .nbmem-note { font-size: 15px; padding: 9px 12px; }
.nbmem.nbmem table { width: 100%; margin: 0; border: none; border-collapse: collapse; table-layout: auto;
  font: inherit; color: inherit; }
.nbmem.nbmem.nbmem tbody tr { background: none; }
.nbmem.nbmem td { padding: 3px 16px 3px 0; border: none; border-bottom: 1px solid #8882; text-align: left;
  vertical-align: middle; white-space: normal; overflow-wrap: anywhere; min-width: 6em; max-width: 40em; }
.nbmem-scrolls { overflow: auto; max-height: 260px; }
.nbmem-pair { align-items: flex-end; }
.nbmem-pair > * { flex-basis: 130px; }
.nbmem-help { font-size: 11px; line-height: 1.3; opacity: .75; }
.nbmem-examples { display: flex; gap: 4px 16px; flex-wrap: wrap; font-size: 12px; }
.nbmem-examples > * { flex: 1 1 140px; min-width: 0; max-height: 240px; overflow: auto; overflow-wrap: anywhere; }
.nbmem.nbmem .nbmem-examples img { float: left; margin-right: 8px; max-height: 64px; }
.nbmem-metrics { max-width: 560px; }
.nbmem-narrow { max-width: 720px; }
.nbmem-label { font-size: 12px; font-weight: 600; }
.nbmem mark { background: #2fb49b40; color: inherit; padding: 0; }
.nbmem-said { white-space: pre-wrap; }
.nbmem a { color: #4f83e3; }
.nbmem summary { cursor: pointer; font-weight: 600; display: block; list-style: none; }
.nbmem summary::before { content: "▸ "; }
.nbmem details[open] > summary::before { content: "▾ "; }
.nbmem svg { width: 100%; height: auto; display: block; }
.nbmem.nbmem img, .nbmem video { max-width: 100%; max-height: 320px; margin: 0; border-radius: 4px; display: block; }
.nbmem.nbmem img.nbmem-plot { width: 100%; height: auto; max-height: none; }
.nbmem.nbmem img.nbmem-bar { width: 100%; height: 18px; margin: 3px 0; }
.nbmem.nbmem img.nbmem-thin { height: 7px; }
.nbmem.nbmem img.nbmem-key { display: inline; border-radius: 2px; }
.nbmem audio { height: 30px; width: 240px; max-width: 100%; display: block; }
.nbmem.nbmem pre { background: var(--surface); padding: 10px; margin: 0; border-radius: 5px; white-space: pre-wrap;
  overflow-wrap: anywhere; word-break: normal; font: 12px/1.5 var(--jp-code-font-family, monospace); color: inherit; }
/* Where a notebook is opened without its kernel, JupyterLab puts an error in the place of each widget. */
.jp-OutputArea:has(.nbmem) .jp-OutputArea-output.jupyter-widgets:not(:has(*)) { font-size: 0; }
.jp-OutputArea:has(.nbmem) .jp-OutputArea-output.jupyter-widgets:not(:has(*))::after {
  content: "Run this cell again to bring back its controls."; font-size: 13px; opacity: .7; }
</style>"""

WIDGET_STYLE = """<style>
.nbmem .widget-box, .nbmem.widget-box { overflow: visible; gap: 8px 12px; }
.nbmem .jupyter-widgets { margin: 0; }
.nbmem .widget-html > .widget-html-content { line-height: 1.45; min-width: 0; color: inherit; font-size: 13px; }
.nbmem .widget-html:has(> .widget-html-content:empty), .nbmem .widget-box:empty, .nbmem .widget-html.nbmem-unseen {
  display: none; }
.nbmem .jupyter-button { width: auto; flex: none; padding: 0 14px; border-radius: 5px; box-shadow: none; }
.nbmem .widget-toggle-buttons .jupyter-button { margin: 0 6px 0 0; }
.nbmem .widget-toggle-buttons .jupyter-button.mod-active { background: #4f83e3; color: white; box-shadow: none; }
.nbmem input[type=text], .nbmem select, .nbmem textarea { border-radius: 5px; }
.nbmem .widget-dropdown > select { appearance: auto; background-image: none; padding-right: 4px; }
.nbmem .widget-checkbox input { margin-right: 6px; vertical-align: -2px; }
.nbmem .nbmem-fold { background: none; padding: 0; font-weight: 600; color: inherit; align-self: flex-start;
  height: 20px; line-height: 20px; }
.nbmem .nbmem-fold:hover:enabled, .nbmem .nbmem-fold:focus:enabled, .nbmem .nbmem-fold:active {
  box-shadow: none; outline: none; background: none; text-decoration: underline; }
.nbmem .widget-box.nbmem-field { gap: 2px; }
.nbmem .widget-box.nbmem-topics { padding-left: 14px; }
.nbmem .nbmem-step + .nbmem-step, .nbmem :is(.nbmem-trying, .nbmem-applying, .nbmem-export) {
  border-top: 1px solid var(--line); margin-top: 4px; padding-top: 10px; }
.nbmem-stale { opacity: .35; }
/* The buttons for uploads work only where the page runs nbmem's script. Elsewhere a sentence takes their place. */
.nbmem .nbmem-with-script, .nbmem-scripted .nbmem .nbmem-without-script { display: none; }
.nbmem-scripted .nbmem .nbmem-with-script { display: flex; gap: 12px; }
.nbmem-while-waiting, .nbmem-while-sending, [data-sending] .nbmem-unless-sending { display: none; }
[data-waiting] .nbmem-while-waiting, [data-sending] .nbmem-while-sending { display: block; }
.nbmem-scripted .nbmem-uploader:not([data-waiting]) .nbmem-remarks, .nbmem .nbmem-receipt:has([data-piece]:empty) {
  display: none; }
.nbmem [data-sending] .nbmem-with-script { opacity: .4; }
/* Jupyter gives a widget this class once its kernel is gone. */
.nbmem .widget-html.nbmem-orphaned { display: none; }
.nbmem.jupyter-widgets-disconnected > .widget-html.nbmem-orphaned { display: flex; order: -9; }
.nbmem.jupyter-widgets-disconnected > :not(.nbmem-orphaned) { opacity: .35; pointer-events: none; }
.nbmem.jupyter-widgets-disconnected :is(.nbmem-progress, .nbmem-stop) { display: none; }
.nbmem.jupyter-widgets-disconnected::before, .nbmem .jupyter-widgets-disconnected::before { content: none; }
</style>"""
