//! How much memory a GPU has left. wgpu does not say, so this asks the API below it.

#[cfg(target_vendor = "apple")]
pub fn free_bytes(adapter: &wgpu::Adapter) -> Option<usize> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only asked questions.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    let budget = device.recommendedMaxWorkingSetSize() as usize;
    Some(budget.saturating_sub(device.currentAllocatedSize()))
}

#[cfg(not(target_vendor = "apple"))]
pub fn free_bytes(adapter: &wgpu::Adapter) -> Option<usize> {
    #[cfg(windows)]
    // SAFETY: the handle is only asked questions.
    if let Some(adapter) = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() } {
        // The default group is the GPU's own memory.
        let memory = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
        return Some(memory.Budget.saturating_sub(memory.CurrentUsage) as usize);
    }
    on_vulkan(adapter)
}

/// Of the largest heap on the device.
#[cfg(not(target_vendor = "apple"))]
fn on_vulkan(adapter: &wgpu::Adapter) -> Option<usize> {
    use ash::vk;
    // SAFETY: the handle is only asked questions.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, capabilities) =
        (adapter.shared_instance(), adapter.physical_device_capabilities());
    if instance.instance_api_version() < vk::API_VERSION_1_1
        || !capabilities.supports_extension(ash::ext::memory_budget::NAME)
    {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the instance has this call, and the device has the extension.
    unsafe {
        let card = adapter.raw_physical_device();
        instance.raw_instance().get_physical_device_memory_properties2(card, &mut properties);
    }
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (heap, _) = own.max_by_key(|(_, heap)| heap.size)?;
    Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]) as usize)
}
