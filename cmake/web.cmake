# Bundles web/ twice: as QuickJS bytecode for the static figures, and as the script of report.html.
set(WEB ${CMAKE_BINARY_DIR}/web)
file(GLOB_RECURSE web_sources CONFIGURE_DEPENDS web/src/*)
set(web_packages ${CMAKE_SOURCE_DIR}/web/node_modules/.package-lock.json)
add_custom_command(
  OUTPUT ${web_packages}
  COMMAND ${WITH_TOOLS} npm ci --silent --no-audit --no-fund --ignore-scripts
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/web
  DEPENDS web/package-lock.json
  COMMENT "Fetching Vega and Vega-Lite")
add_custom_command(
  OUTPUT ${WEB}/figure_script.c ${WEB}/page.js ${WEB}/page.css
  COMMAND ${WITH_TOOLS} node_modules/.bin/esbuild static=src/static.ts page=src/page/main.ts page=src/page/page.css
          --bundle --minify --target=es2022 --log-level=warning --outdir=${WEB}
  COMMAND ${TOOLS}/bin/qjsc -c -s -N attnscope_figure_script -o ${WEB}/figure_script.c ${WEB}/static.js
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/web
  DEPENDS ${web_sources} ${web_packages}
  COMMENT "Bundling the charts and the report page")
