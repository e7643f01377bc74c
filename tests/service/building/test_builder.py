import asyncio
import threading

import pytest

from fuseline_service.building.builder import Builder
from fuseline_service.building.messages import DeviceInfo
from fuseline_service.settings import Settings
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuildRecipe, UploadManifest


def test_what_a_transfer_writes_after_its_version_was_deleted_is_swept(tmp_path):
    data = DataDir(tmp_path / "data", str(tmp_path / "shared"))
    builder = Builder(data, DeviceInfo("cpu", "cpu", 0, "", "key", ""), Settings.read())
    upload = UploadManifest(model="0" * 64)
    begun, may_go_on, written = (threading.Event() for _ in range(3))

    def slow_fetch(digest, scratch):
        begun.set()
        may_go_on.wait()
        data.store.keep(upload, {})
        written.set()

    async def delete_meanwhile():
        recipe = BuildRecipe(upload=upload.digest(), options={})
        build = asyncio.create_task(builder.obtain(recipe, print))
        await asyncio.to_thread(begun.wait)
        build.cancel()
        with pytest.raises(asyncio.CancelledError):
            await build
        await builder.sweep()
        may_go_on.set()
        await asyncio.to_thread(written.wait)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    data.shared.transfers.fetch = slow_fetch
    asyncio.run(delete_meanwhile())
    assert not data.store.objects.keys("blobs")
